# @package _global_
address: 127.0.0.1:9090  # the server's HOST:PORT
certs: null         # this process's certificate folder
insecure: false     # true turns TLS and authentication off, for a trial
