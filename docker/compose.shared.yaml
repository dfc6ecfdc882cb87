# Add to compose.yaml to let the head and the agents see the gateway's folders too. See docs/deploy.md.
x-shared: &shared
  volumes:
    - ${UNIORCH_WORK:-work}:${UNIORCH_WORK:-/work}
    - ../examples:/examples:ro

services:
  hhem: *shared
  fast: *shared
  slow: *shared
