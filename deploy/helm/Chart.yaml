apiVersion: v2
name: tensorhold
description: A tensorhold server on each node, in one cluster, with a local socket for that node's pods
type: application
version: 0.2.0
appVersion: 0.2.0
