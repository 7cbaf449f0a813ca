address: ???        # a health= port, or with certs the server's address
certs: null         # any certificate folder of the federation
wait: 5             # seconds to wait for an answer
