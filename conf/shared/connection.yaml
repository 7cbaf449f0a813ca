# @package _global_
address: 127.0.0.1:9090  # the server's HOST:PORT
certs: null         # this party's certificate folder
insecure: false     # true drops TLS, for a trial
