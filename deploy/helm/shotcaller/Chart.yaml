apiVersion: v2
name: shotcaller
description: An OpenAI-compatible proxy that improves an application's prompts from its own feedback.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
