# Latency routing. Call it with namespace "latency" and the players' pings:
#
#   allocgate-latency: eu=110,us=25; eu=95,us=40
#
# The region with the lowest mean goes first. Priority and weight order the
# clusters within a region, and all of them for a call without the header.
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: eu-1
  namespace: latency
  annotations:
    allocgate.dev/region: eu # the name that the header uses
spec:
  priority: 1
  weight: 100
  connectionInfo:
    clusterName: eu-1
    namespace: games
    allocationEndpoints: ["127.0.0.1:9441"]
    secretName: allocator-client
---
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: eu-2
  namespace: latency
  annotations:
    allocgate.dev/region: eu
spec:
  priority: 2 # after eu-1, but before a region that is further away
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
  namespace: latency
  annotations:
    allocgate.dev/region: us
spec:
  priority: 1
  weight: 100
  connectionInfo:
    clusterName: us-1
    namespace: games
    allocationEndpoints: ["127.0.0.1:9443"]
    secretName: allocator-client
