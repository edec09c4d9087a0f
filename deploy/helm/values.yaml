# Required: wherever you pushed the image that the Dockerfile builds, with its tag.
image: ""
imagePullSecrets: []

# Required: etcd://[USER@]HOST:PORT,HOST:PORT/NAME, or etcds:// for TLS. Do not use Kubernetes' own etcd.
cluster: ""
etcd:
  # A Secret with ca.crt, the authority of etcd's certificates.
  caSecret: ""
  # A Secret with tls.crt and tls.key, if etcd asks its clients for a certificate.
  clientSecret: ""
  # A Secret with `password`, if `cluster` names a user.
  passwordSecret: ""

# A Secret with `token`.
tokenSecret: tensorhold-token

tls:
  # With false, the token and the tensors cross the network in the clear.
  enabled: true
  # A Secret with tls.crt, tls.key and ca.crt. The certificate must name *.NAMESPACE.pod.CLUSTER_DOMAIN.
  secret: tensorhold-tls
  # Admit only clients with a certificate from ca.crt. The servers present their own to each other.
  mutual: false
clusterDomain: cluster.local

# Prefixes that every server follows. Leave out any that a pod publishes through one of these servers.
follow: []
# More options for `tensorhold serve`, such as [--memory, 12GiB] or [--metrics, "0.0.0.0:9420"].
extraArgs: []
extraEnv: []

# Folders on each node. Two installations on one node need different ones.
hostPaths:
  # Whoever mounts this folder and is in group 7420 is trusted with every tensor.
  socket: /run/tensorhold
  data: /var/lib/tensorhold
  kernels: /var/cache/tensorhold

# Tensors count against this limit, whoever maps them, and the server keeps within it.
resources:
  limits: { memory: 16Gi }
nodeSelector: {}
tolerations: []
podAnnotations: {}
priorityClassName: ""
runtimeClassName: ""
