parts: null         # a folder of partitions; null splits the demo graph
clients: null       # the number of clients for the demo graph; null is 3
allow: features     # the exchanges that every client consents to
source: .           # the checkout to build the image from; null uses an existing image
image: fedgraph:local
out: compose.yaml   # the file to write; runs go to runs/ beside it
overwrite: false    # replace an earlier result in out
