# An ordinary Agones Fleet, for `allocgate simulate` and `allocgate demo`.
# Save an edit and the simulated cluster follows it.
apiVersion: agones.dev/v1
kind: Fleet
metadata:
  name: arena
  namespace: games # the connectionInfo.namespace of the example policies
spec:
  replicas: 200 # Ready and Allocated servers together
  scheduling: Packed
  priorities: # on a scale-down, give up the server with most free places first
    - type: List
      key: players
      order: Descending
  allocationOverflow: # for the Allocated servers beyond `replicas`, and those of an old template
    labels:
      open: "false"
  template:
    metadata:
      labels:
        open: "true"
        version: "1.0"
    spec:
      ports:
        - name: default
          containerPort: 7654
      counters:
        rooms:
          count: 0
          capacity: 4
      lists:
        players:
          capacity: 8
      template: # the pod; the simulator only notices when it changes
        spec:
          containers:
            - name: arena
              image: example.com/arena:1.0
