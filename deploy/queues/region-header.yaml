# For a matchmaker that sends a header such as `region: europe-west1`, as Google's global multiplayer
# demo does. Give each policy the annotation allocgate.dev/region with one of those names. A call
# without the header may go to any region.
queues:
  - name: regions
    match: {namespace: default}
    headers:
      allocgate-regions: {header: region}
      allocgate-wait: 12s
