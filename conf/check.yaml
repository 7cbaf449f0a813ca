defaults:
  - _self_
  - shared/connection

folder: ???         # the client's partition
proxy: null         # http://USER:PASSWORD@HOST:PORT; null follows https_proxy and no_proxy
wait: 10            # seconds to wait for each step
