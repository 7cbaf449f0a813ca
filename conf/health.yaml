address: ???        # a health= port, or with certs the server's own address
certs: null         # any certificate folder of the federation
wait: 5             # seconds
