apiVersion: v2
name: dsec
description: Sandboxes for training and evaluating AI agents with reinforcement learning
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
