# A 5% canary. Call it with namespace "canary".
#
# eu-2 runs the new build and is asked first on one call in twenty. To roll
# forward, raise its weight; to roll back, set it to 0.
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: eu-1
  namespace: canary
  labels:
    track: stable
spec:
  priority: 1
  weight: 95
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
  namespace: canary
  labels:
    track: canary # testers select this label to land here every time
spec:
  priority: 1
  weight: 5 # it also takes the calls that eu-1 has no room for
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
  namespace: canary
  labels:
    track: stable
spec:
  priority: 2
  weight: 100
  connectionInfo:
    clusterName: us-1
    namespace: games
    allocationEndpoints: ["127.0.0.1:9443"]
    secretName: allocator-client
