# Hands applications' spans and log events to `loopguard serve`, or to a load balancer of replicas. See docs/serve.md.
#
#   LOOPGUARD_URL    the address of the server or the load balancer
#   LOOPGUARD_TOKEN  the server's token
#   LISTEN_HOST      the address to listen on. These ports ask for no token and use no TLS: keep them private

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: "${env:LISTEN_HOST:-localhost}:4317"
      http:
        endpoint: "${env:LISTEN_HOST:-localhost}:4318"

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024
  # The timeout is added to the delay of every verdict. The size keeps a request under --max-body-mb.
  batch:
    timeout: 100ms
    send_batch_size: 256
    send_batch_max_size: 256

exporters:
  otlp_http/loopguard:
    endpoint: "${env:LOOPGUARD_URL:-http://127.0.0.1:8765}"
    headers:
      authorization: "Bearer ${env:LOOPGUARD_TOKEN}"
    retry_on_failure:
      enabled: true
      initial_interval: 500ms
      max_interval: 5s
      max_elapsed_time: 60s
    # One at a time keeps spans in order. The guard judges them in the order in which they come.
    sending_queue:
      enabled: true
      num_consumers: 1

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_http/loopguard]
    logs:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_http/loopguard]
