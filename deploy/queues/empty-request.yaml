# For a matchmaker that sends {} with no key, as Unity's Agones module does, and asks again if it is
# refused. The queue chooses its fleet, and lets it wait in line. Keep the wait below the caller's
# own timeout, so that no server goes to a caller who has gone.
queues:
  - name: unity
    # Its name in the clients file, or else its certificate's. Without this, the calls of every other
    # matchmaker would be narrowed to this fleet too.
    match: {client: matchmaker}
    versions:
      - {matchLabels: {agones.dev/fleet: arena}, weight: 100}
    headers:
      allocgate-wait: 12s
