apiVersion: v2
name: mc-common
description: The templates that every operator's chart shares
type: library
version: 0.1.0
