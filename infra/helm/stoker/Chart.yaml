apiVersion: v2
name: stoker
description: One model, served by Stoker
version: 0.1.0
