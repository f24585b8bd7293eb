apiVersion: v2
name: kvfence
description: The kvfence gateway, and a watch that keeps auditing it
type: application
version: 0.1.0
appVersion: "0.1.0"
