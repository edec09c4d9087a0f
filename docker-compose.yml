# docker compose up                  a server on the CPU, with a producer and a consumer that share a tensor
# docker compose --profile gpu up    the same on an NVIDIA GPU
# docker compose up -d server        the server alone
name: tensorhold

x-confined: &confined
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-cpu: &cpu
  profiles: ["", cpu] # the empty name: when no profile is asked for
  build:
    context: .
    target: cpu
    args: [BASE_IMAGE]

x-gpu: &gpu
  profiles: [gpu]
  build:
    context: .
    target: cuda
    args: [BASE_IMAGE, CUDA_EXTRA]
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

x-server: &server
  # The container's own interface is not loopback. The host publishes the ports on loopback only.
  command: [serve, --listen, "0.0.0.0:7420", --plaintext]
  environment: [TENSORHOLD_TOKEN, TENSORHOLD_MEMORY]
  ports: ["127.0.0.1:7420:7420", "127.0.0.1:7421:7421"] # gRPC, and the data port
  volumes:
    - data:/var/lib/tensorhold
    - kernels:/var/cache/tensorhold
    - socket:/run/tensorhold
  stop_grace_period: 2m # for the last checkpoint
  restart: unless-stopped

# All that a client needs in order to share memory is the socket.
x-client: &client
  entrypoint: [python, /deploy/share.py]
  environment:
    TENSORHOLD_ADDRESS: /run/tensorhold/tensorhold.sock
  network_mode: none
  healthcheck: { disable: true }
  volumes:
    - socket:/run/tensorhold:ro
    - ./deploy:/deploy:ro

services:
  server:
    <<: [*confined, *cpu, *server]
  producer:
    <<: [*confined, *cpu, *client]
    command: [produce]
    depends_on: { server: { condition: service_healthy } }
  consumer:
    <<: [*confined, *cpu, *client]
    command: [consume]
    depends_on: { server: { condition: service_healthy } }

  server-gpu:
    <<: [*confined, *gpu, *server]
    command: [serve, --listen, "0.0.0.0:7420", --plaintext, --device, "cuda:0"]
  producer-gpu:
    <<: [*confined, *gpu, *client]
    command: [produce]
    depends_on: { server-gpu: { condition: service_healthy } }
  consumer-gpu:
    <<: [*confined, *gpu, *client]
    command: [consume]
    depends_on: { server-gpu: { condition: service_healthy } }

volumes:
  data:
  kernels:
  socket:
