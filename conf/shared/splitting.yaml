# @package _global_
clients: null       # the number of clients; null is 3, unless the data or the partition decides
partition_seed: null  # the seed for assigning owners; null is seed
split_seed: null    # the seed for a random train/val/test split; null is seed
split_file: null    # a file or folder that lists the split
