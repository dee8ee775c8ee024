# Draining a region. Call it with namespace "drain".
#
# Both eu clusters are drained, so new matches start in us-1. Running matches go
# on, and can still be backfilled. Remove the annotations to bring eu back.
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: eu-1
  namespace: drain
  annotations:
    allocgate.dev/region: eu
    allocgate.dev/drain: "true"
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
  namespace: drain
  annotations:
    allocgate.dev/region: eu
    allocgate.dev/drain: "true"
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
  namespace: drain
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
