apiVersion: v2
name: parity
description: What the behaviour helm-upgrade installs
version: 0.1.0
