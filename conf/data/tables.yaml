# Your own node and edge tables: CSV, TSV, gzip or Parquet (docs/tables.md).
reader: tables
nodes: null          # the node table, or {type: file, ...}; without it, the nodes are the edges' ends
edges: ???           # the edge table, or {relation: file, ...}
schema: null         # a schema.yaml that fixes columns, categories, classes and scaling
task: ${oc.select:task.name,null}  # edge seeks the label among the edges; link guesses no label

# Columns, by name or by position from 0 (-1 is the last), in whichever table has them. null takes the
# schema's, or guesses. id, label, time, source and target also take {type or relation: column, ...}.
id: null
label: null          # one column, or a list of them
owner: ${oc.select:partition.column,null}
time: null           # splits by time; in the edge table it also keeps repeats distinct
source: null
target: null
source_owner: null   # who owns each end of an edge
target_owner: null
edge_id: null        # names an edge in predictions, keeps repeats distinct, and matches one that two owners list
weight: null         # an edge's weight in weighted sampling

# Several types of node or edge.
node_type: null      # the column of the node table that gives each node's type
edge_type: null      # the column of the edge table that gives each edge's relation
source_type: null    # a node type, a column of types, or {relation: either}; null goes by names and ids
target_type: null

# What the columns mean. A schema fixes these.
features: null       # a list of columns; null is all that have no other role; [] is none
edge_features: null  # a list of columns, or all; null leaves them to features, and without that is all if labelled
exclude: []          # columns to leave out of the features
types: null          # {column: number | boolean | date | category | tokens}, where the guess is wrong
label_kind: null     # class, multilabel or regression; null guesses
split: null          # a column, or [train, val, test] shares; null is a column named split, else 60/20/20,
                     # or 70/15/15 for edges with times
directed: null       # true keeps each edge's direction; null is true if edges have labels or features
reverse: null        # messages also pass against directed edges; null is true, but for bare edges among labelled nodes
ids: null            # global makes a node's key independent of its owner; null is per_owner
nulls: null          # spellings of a missing value; null is \N, NULL, NA, N/A, #N/A and NaN

# Rows that cannot be used: error, or drop with a count.
repeated_ids: error
unknown_nodes: error

# How the files are written. null detects it.
header: null         # true, false, or the header's line number
separator: null      # one character, or tab, space, comma, semicolon or pipe
edge_header: null    # for an edge table that differs from the node table
edge_separator: null
encoding: null       # such as cp1250; null reads UTF-8, UTF-16 and Windows-1252
decimal: null        # point or comma
dates: null          # dmy, mdy or ymd
