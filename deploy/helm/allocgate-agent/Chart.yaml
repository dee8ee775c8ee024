apiVersion: v2
name: allocgate-agent
description: Allocates the GameServers of one cluster for allocgate, and can reap its orphans
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
keywords: [agones, gameserver, allocator]
