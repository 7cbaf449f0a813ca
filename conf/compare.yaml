defaults:
  - simulate
  - _self_

seeds: 3            # how many, counted on from seed, or a list of them
address: null       # HOST:PORT: be the server of real clients, which stay for every run
certs: null
insecure: false
wait: 600           # seconds to wait for the clients
