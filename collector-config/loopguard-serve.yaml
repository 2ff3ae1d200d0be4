# Routes spans by trace id to replicas of `loopguard serve` that share one Redis. See docs/serve.md.
#
# The load-balancing exporter speaks only gRPC, and `loopguard serve` only HTTP. So run this Collector beside each
# replica. It takes any application's spans on 4317 and 4318, sends each trace to one peer's port 4327, and hands what
# comes in there to its own replica.
#
#   LOOPGUARD_PEERS  a DNS name with one address for each of these Collectors, such as a headless Service
#   LOOPGUARD_TOKEN  the replicas' token
#   LISTEN_HOST      the address to listen on. These ports ask for no token and use no TLS: keep them private

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: "${env:LISTEN_HOST:-localhost}:4317"
      http:
        endpoint: "${env:LISTEN_HOST:-localhost}:4318"
  otlp/from_peers:
    protocols:
      grpc:
        endpoint: "${env:LISTEN_HOST:-localhost}:4327"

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
  load_balancing:
    routing_key: traceID
    resolver:
      dns:
        hostname: "${env:LOOPGUARD_PEERS}"
        port: "4327"
    # Retries at this level are routed again, so they find a peer that is alive. A span that comes twice counts once.
    # They have no defaults here: without max_elapsed_time they would never end.
    timeout: 10s
    retry_on_failure:
      enabled: true
      initial_interval: 500ms
      multiplier: 1.5
      max_interval: 5s
      max_elapsed_time: 60s
    sending_queue:
      enabled: true
    protocol:
      otlp:
        tls:
          insecure: true
        retry_on_failure:
          enabled: false
        sending_queue:
          enabled: false
  otlp_http/loopguard:
    endpoint: "${env:LOOPGUARD_URL:-http://127.0.0.1:8765}"
    headers:
      authorization: "Bearer ${env:LOOPGUARD_TOKEN}"
    retry_on_failure:
      enabled: true
      initial_interval: 500ms
      max_interval: 5s
      max_elapsed_time: 60s
    # One at a time keeps spans in order, which is the cheap case for the guard.
    sending_queue:
      enabled: true
      num_consumers: 1

service:
  pipelines:
    traces/route:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [load_balancing]
    traces/judge:
      receivers: [otlp/from_peers]
      processors: [memory_limiter, batch]
      exporters: [otlp_http/loopguard]
    # Log events can hold a model call's content. They are routed by trace id too, so they meet their spans.
    logs/route:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [load_balancing]
    logs/judge:
      receivers: [otlp/from_peers]
      processors: [memory_limiter, batch]
      exporters: [otlp_http/loopguard]
