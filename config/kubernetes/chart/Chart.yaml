apiVersion: v2
name: swml
description: Aggregation daemons that share the allreduce calls of training jobs
version: 0.2.0
