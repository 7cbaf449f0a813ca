# @package _global_
# Your own table with a molecule a row: CSV, TSV, gzip or Parquet (docs/graphs.md).
defaults:
  - override /task: graph

data:
  reader: smiles
  file: ???

  # Columns, by name or by position from 0 (-1 is the last). null guesses.
  smiles: null
  id: null          # without one, the ids are the rows' numbers from 0
  label: null       # one column, or a list of them
  owner: ${oc.select:partition.column,null}

  label_kind: null  # class, multilabel or regression; null guesses
  classes: null     # all classes, in order; null is those in the labels
  nulls: null       # spellings of a missing label; null is \N, NULL, NA, N/A, #N/A and NaN
  split: null       # [train, val, test] shares, or a column; null is a column named split, or 80/10/10
  split_by: random  # or scaffold: molecules with one scaffold stay in one part
  fraction: 1.0     # the share of the graphs to use
  coordinates: false  # give each molecule the 3-D coordinates of one conformer

  # How the file is written. null detects it.
  header: null      # true, false, or the header's line number
  separator: null   # one character, or tab, space, comma, semicolon or pipe
  encoding: null    # such as cp1250; null reads UTF-8, UTF-16 and Windows-1252
  decimal: null     # point or comma
