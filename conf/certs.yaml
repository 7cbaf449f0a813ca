action: issue       # issue, request, sign, renew or revoke
names: []           # clients
hosts: []           # the names and addresses that clients dial; giving them selects the server
request: null       # the request to sign
days: 365
ca:                 # an existing CA, in place of the one made in out/ca
  cert: null
  key: null
out: certs
