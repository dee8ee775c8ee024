# Tries version 1.5 on 5% of the matches of one game, whose calls select `game: arena`. The fleets'
# autoscalers are in ../scaling/rollout.yaml.
#
# Go on by saving other weights: 50 and 50, and then 100 and 0. To go back, save 0 and 100.
# A call whose version has no Ready server gets the other, unless that has weight 0. It then waits
# for a server to start, so the wait is longer than a start-up.
queues:
  - name: arena
    match: {selects: {game: arena}}
    versions:
      - {matchLabels: {version: "1.5"}, weight: 5}
      - {matchLabels: {version: "1.4"}, weight: 95}
    headers:
      allocgate-wait: 2m
