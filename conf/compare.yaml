defaults:
  - simulate
  - _self_

seeds: 3            # the number of seeds, counted up from seed, or a list
address: null       # HOST:PORT on which to serve real clients
certs: null
insecure: false
wait: 600           # seconds to wait for the clients to join
