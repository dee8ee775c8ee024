# For the cluster "cloud". With no `buffer` and no `min`, the fleet has no servers until calls
# want some. The first calls wait for one start-up, so send them with `allocgate-wait: 2m`,
# and give the client a timeout above that. A matchmaker that retries a 429 needs no header.
# While calls keep coming, even hours apart, some servers stay Ready. Add `at-once=0.5` to let
# the fleet be empty between such calls.
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata:
  name: arena
  namespace: games
spec:
  fleetName: arena
  sync:
    type: FixedInterval
    fixedInterval:
      seconds: 1
  policy:
    type: Webhook
    webhook:
      url: https://cloud:${CLOUD_TOKEN}@${GATEWAY}/autoscale?max=1000&startup=60s
      caBundle: ${CA_BUNDLE}
