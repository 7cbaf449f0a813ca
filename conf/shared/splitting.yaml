# @package _global_
clients: null       # null is 3, unless the data or the partition decides
partition_seed: null  # decides the owners; null is seed
split_seed: null    # decides a random split into train, val and test; null is seed
split_file: null    # a file or folder that gives the split: text, CSV, JSON, .npy or .npz
