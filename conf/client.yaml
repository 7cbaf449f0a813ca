defaults:
  - _self_
  - shared/connection
  - shared/hardware
  - shared/policy

folder: ???         # this client's partition
allow: none         # the exchanges that it consents to: none, features, activations, aggregates, or a list
precision: float32  # or bfloat16, for the matrix products of training
out: null           # its state folder; null is runs/<its name>
predictions: predictions.csv  # or .parquet: the file in out that gets the scores of its own nodes
embeddings: false   # add the rows that the last layer reads
pairs: null         # task=link: a table of pairs to score
top: null           # task=link: links to list for each own node; null is 10
wait: 600           # seconds to keep trying while the server is out of reach
proxy: null         # http://USER:PASSWORD@HOST:PORT; null follows https_proxy and no_proxy
listen: null        # HOST:PORT on which to take peers' calls directly
advertise: null     # HOST:PORT that peers dial, if it is not the one in listen
direct: true        # false calls every peer through the relay, even one that listens
plugins: []         # Python files or modules to load, which register models and hooks
health: null        # HOST:PORT for gRPC health checks without TLS
metrics: null       # HOST:PORT for Prometheus
runtime: grpc       # or superlink, as at the server
supernode:
  superlink: null   # HOST:PORT that it dials; null is the server's host, and the port that the server names
  ca: null          # the CA file of that SuperLink; null is the federation's
  address: null     # HOST:PORT of the Runtime API of a SuperNode that already runs; null starts one
  id: null          # that SuperNode's id
  secret: null      # its --superexec-auth-secret-file, if it has one
