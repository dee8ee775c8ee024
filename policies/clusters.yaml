# Three clusters behind one gateway. Calls are shared between eu-1 and eu-2, and
# go to us-1 only when both are full or down.
#
# These are Agones's own GameServerAllocationPolicy objects, so this file also
# works with `kubectl apply`. Save an edit and the running gateway follows it.
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: eu-1
  namespace: default # serves requests for this namespace
  labels: # what a request's multiClusterSetting.policySelector matches
    cloud: metal
    region: eu
  annotations:
    allocgate.dev/region: eu # for the allocgate-latency and allocgate-regions headers
    # allocgate.dev/drain: "true" # start no new match here
spec:
  priority: 1 # lower goes first
  weight: 100 # share of the calls within this priority
  connectionInfo:
    clusterName: eu-1
    namespace: games # where the fleets are, in that cluster
    allocationEndpoints: ["127.0.0.1:9441"] # its agones-allocator service; port 443 if absent
    secretName: allocator-client # a folder in --secrets-dir: tls.crt, tls.key, ca.crt
---
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: eu-2
  namespace: default
  labels:
    cloud: public
    region: eu
  annotations:
    allocgate.dev/region: eu
spec:
  priority: 1
  weight: 100
  connectionInfo:
    clusterName: eu-2
    namespace: games
    allocationEndpoints: ["127.0.0.1:9442"]
    secretName: allocator-client
---
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: us-1
  namespace: default
  labels:
    cloud: public
    region: us
  annotations:
    allocgate.dev/region: us
spec:
  priority: 2
  weight: 100
  connectionInfo:
    clusterName: us-1
    namespace: games
    allocationEndpoints: ["127.0.0.1:9443"]
    secretName: allocator-client
