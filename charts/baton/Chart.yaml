apiVersion: v2
name: baton
description: The Baton operator, which serves language models with separate prefill and decode workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
