# For the cluster "cloud": a fleet for each version, and calls that select by the label `version`.
# A queue can add that label by weight, as in ../queues/rollout.yaml.
# As the calls move, the new fleet starts and the old one empties. Then set the old one's `max`
# to 0, so that no alert misses it, and delete it. The first calls for a version wait for one
# start-up, so send them with `allocgate-wait: 2m`.
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata:
  name: arena-1-4
  namespace: games
spec:
  fleetName: arena-1-4
  sync:
    type: FixedInterval
    fixedInterval:
      seconds: 1
  policy:
    type: Webhook
    webhook:
      url: https://cloud:${CLOUD_TOKEN}@${GATEWAY}/autoscale?max=1000&startup=60s&labels=game:arena,version:1.4
      caBundle: ${CA_BUNDLE}
---
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata:
  name: arena-1-5
  namespace: games
spec:
  fleetName: arena-1-5
  sync:
    type: FixedInterval
    fixedInterval:
      seconds: 1
  policy:
    type: Webhook
    webhook:
      url: https://cloud:${CLOUD_TOKEN}@${GATEWAY}/autoscale?max=1000&startup=60s&labels=game:arena,version:1.5
      caBundle: ${CA_BUNDLE}
