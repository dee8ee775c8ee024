# For the cluster "metal": 100 spare servers for a launch at a set time, and 10 before and after.
# Set WARM_FROM some minutes before the doors open, and WARM_UNTIL to when the first wave is over,
# both as in 2030-03-01T17:45:00Z. Give each fleet of the launch such an autoscaler.
#
# Both entries call the gateway, so it keeps seeing the fleet, and can still go above the buffer
# or start the next tier. Agones needs 1.51 or later for a Schedule, and refuses one whose end has
# passed, so remove that entry before you next change this autoscaler.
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
    type: Chain
    chain:
      - id: launch
        type: Schedule
        schedule:
          between:
            start: "${WARM_FROM}"
            end: "${WARM_UNTIL}"
          policy:
            type: Webhook
            webhook:
              url: https://metal:${METAL_TOKEN}@${GATEWAY}/autoscale?max=200&buffer=100&startup=20s
              caBundle: ${CA_BUNDLE}
      - id: ordinary
        type: Webhook
        webhook:
          url: https://metal:${METAL_TOKEN}@${GATEWAY}/autoscale?max=200&buffer=10&startup=20s
          caBundle: ${CA_BUNDLE}
