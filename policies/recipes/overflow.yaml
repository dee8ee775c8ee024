# Own hardware first, cloud overflow. Call it with namespace "overflow".
#
# eu-1 is already paid for, so it takes every match it has room for. The cloud
# clusters get calls only while it is full or down.
apiVersion: multicluster.agones.dev/v1
kind: GameServerAllocationPolicy
metadata:
  name: eu-1
  namespace: overflow
  labels:
    cloud: metal
  annotations:
    allocgate.dev/max-in-flight: "200" # a burst past this spills over too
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
  namespace: overflow
  labels:
    cloud: public
spec:
  priority: 2
  weight: 75 # three quarters of the overflow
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
  namespace: overflow
  labels:
    cloud: public
spec:
  priority: 2
  weight: 25
  connectionInfo:
    clusterName: us-1
    namespace: games
    allocationEndpoints: ["127.0.0.1:9443"]
    secretName: allocator-client
