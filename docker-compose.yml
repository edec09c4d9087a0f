# docker compose up                      a server on the CPU, with a producer and a consumer that share a tensor
# docker compose --profile gpu up        the same on an NVIDIA GPU
# docker compose --profile cluster up    etcd and three servers, with a publisher on one and a follower on another
# docker compose up -d server            the server alone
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

x-cluster: &cluster
  profiles: [cluster]
  networks: [cluster]
  build:
    context: .
    target: cpu
    args: [BASE_IMAGE]

x-member: &member
  entrypoint: [sh, -ec, 'TENSORHOLD_TOKEN=$$(cat /run/token/token) exec tensorhold "$$@"', sh]
  environment:
    TENSORHOLD_LISTEN: 0.0.0.0:7420
    TENSORHOLD_PLAINTEXT: "true"
    TENSORHOLD_CLUSTER: etcd://etcd:2379/example
    TENSORHOLD_ADDRESS: /run/tensorhold/tensorhold.sock # for `docker compose exec server-1 tensorhold cluster`
    TENSORHOLD_MEMORY:
  depends_on:
    etcd: { condition: service_healthy }
    token: { condition: service_completed_successfully }
  stop_grace_period: 2m
  restart: unless-stopped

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

  etcd:
    <<: [*confined, *cluster]
    build: { context: ., target: etcd, args: [BASE_IMAGE] }
    command:
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    volumes: ["etcd:/var/lib/etcd"]
    restart: unless-stopped
  token: # The servers need the same one. It is made once, and kept in a volume.
    <<: [*confined, *cluster]
    entrypoint: [sh, -ec]
    command: ["cd /var/lib/tensorhold; test -s token || python -c 'import secrets; print(secrets.token_hex())' > token"]
    healthcheck: { disable: true }
    volumes: ["token:/var/lib/tensorhold"]
  server-1:
    <<: [*confined, *cluster, *member]
    command: [serve, --advertise, "server-1:7420"]
    volumes: ["token:/run/token:ro", "data-1:/var/lib/tensorhold", "socket-1:/run/tensorhold"]
  server-2:
    <<: [*confined, *cluster, *member]
    command: [serve, --advertise, "server-2:7420", --follow, policy/]
    volumes: ["token:/run/token:ro", "data-2:/var/lib/tensorhold", "socket-2:/run/tensorhold"]
  server-3:
    <<: [*confined, *cluster, *member]
    command: [serve, --advertise, "server-3:7420", --follow, policy/]
    volumes: ["token:/run/token:ro", "data-3:/var/lib/tensorhold", "socket-3:/run/tensorhold"]
  publisher:
    <<: [*confined, *cpu, *client]
    profiles: [cluster]
    entrypoint: [python, /deploy/release.py]
    command: [publish]
    volumes: ["socket-1:/run/tensorhold:ro", "./deploy:/deploy:ro"]
    depends_on: &members
      server-1: { condition: service_healthy }
      server-2: { condition: service_healthy }
      server-3: { condition: service_healthy }
  follower:
    <<: [*confined, *cpu, *client]
    profiles: [cluster]
    entrypoint: [python, /deploy/release.py]
    command: [follow]
    volumes: ["socket-3:/run/tensorhold:ro", "./deploy:/deploy:ro"]
    depends_on: *members

networks:
  cluster:
    internal: true # Its traffic is in the clear, and this etcd asks for no password.

volumes:
  data:
  kernels:
  socket:
  etcd:
  token:
  data-1:
  data-2:
  data-3:
  socket-1:
  socket-2:
  socket-3:
