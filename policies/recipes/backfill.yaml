# Backfill: join a running match that has room. Call it with namespace "backfill":
#
#   "gameServerSelectors": [
#     {"gameServerState": "ALLOCATED", "matchLabels": {"open": "true"}},
#     {"gameServerState": "READY"}
#   ]
#
# eu-1 is drained and goes first, so it is sent only the ALLOCATED selector: its
# matches fill up and it starts no more. New matches start in eu-2, then us-1.
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: eu-1
  namespace: backfill
  annotations:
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
  namespace: backfill
spec:
  priority: 2 # one cluster a priority keeps open matches together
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
  namespace: backfill
spec:
  priority: 3
  weight: 100
  connectionInfo:
    clusterName: us-1
    namespace: games
    allocationEndpoints: ["127.0.0.1:9443"]
    secretName: allocator-client
