# Your own node and edge tables: CSV, TSV, gzip or Parquet (docs/tables.md).
reader: tables
nodes: null          # the node table; without it, the nodes are the edges' ends
edges: ???           # the edge table
schema: null         # a schema.yaml that fixes columns, categories, classes and scaling

# Columns, by name or by position from 0 (-1 is the last). null takes the schema's, or guesses.
id: null
label: null          # one column, or a list of them
owner: ${oc.select:partition.column,null}
time: null           # in the node table it splits by time; in the edge table it keeps repeats distinct
source: null
target: null
source_owner: null   # who owns each end of an edge
target_owner: null
edge_id: null        # keeps repeated edges distinct, and matches one that two owners list

# What the columns mean. A schema fixes these.
features: null       # a list of columns; null is all that have no other role; [] is none
exclude: []          # columns to leave out of the features
types: null          # {column: number | boolean | date | category | tokens}, where the guess is wrong
label_kind: null     # class, multilabel or regression; null guesses
split: null          # a column, or [train, val, test] shares; null is a column named split, or 60/20/20
directed: null       # true keeps each edge's direction; null is false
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
