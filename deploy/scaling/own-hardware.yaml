# For the cluster "metal", which policies.yaml puts first. `max` is what its machines hold. What
# goes beyond that starts the fleet of from-zero.yaml, whose comment says how calls wait for it.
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
      url: https://metal:${METAL_TOKEN}@${GATEWAY}/autoscale?max=200&buffer=10&startup=20s
      caBundle: ${CA_BUNDLE}
