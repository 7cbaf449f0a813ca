# The folders that `fedgraph partition` or `fedgraph import` wrote.
reader: partitions
root: ???
