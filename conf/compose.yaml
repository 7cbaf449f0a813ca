parts: null         # a folder of partitions; null splits the demo graph when the services start
clients: null       # into how many parts; null is 3
allow: features     # the exchanges that every client consents to: none, features, or a list
source: .           # the checkout to build the image from; null takes an image that exists
image: fedgraph:local
out: compose.yaml   # the run folders go to runs/ beside it
overwrite: false    # replace that file
