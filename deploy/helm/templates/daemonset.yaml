{{- $image := required "set `image` to where you pushed tensorhold's image" .Values.image }}
{{- $cluster := required "set `cluster` to etcd://HOST:PORT/NAME" .Values.cluster }}
{{- if and .Values.tls.mutual (not .Values.tls.enabled) }}{{ fail "`tls.mutual` needs `tls.enabled`" }}{{ end }}
{{- $labels := dict "app.kubernetes.io/name" .Chart.Name "app.kubernetes.io/instance" .Release.Name }}
{{- $secrets := dict "etcd-ca" .Values.etcd.caSecret "etcd-client" .Values.etcd.clientSecret }}
{{- if .Values.tls.enabled }}{{ $_ := set $secrets "tls" .Values.tls.secret }}{{ end }}
{{- $health := list "tensorhold" "health" "--address" "/run/tensorhold/tensorhold.sock" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  # One node at a time, with a pause in which it can fetch its releases again before the next one loses them.
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1 }
  minReadySeconds: 30
  template:
    metadata:
      labels: {{ toJson $labels }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set TENSORHOLD_* variables of their own
      terminationGracePeriodSeconds: 120 # for the last checkpoint
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      securityContext:
        fsGroup: 7420 # so that the server can read its Secrets
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The kubelet makes a host's folder for root, and fsGroup does not apply to it.
        - name: own-folders
          image: {{ quote $image }}
          command:
            - sh
            - -ec
            - chown 7420:7420 /run/tensorhold /var/lib/tensorhold /var/cache/tensorhold;
              chmod 700 /var/lib/tensorhold /var/cache/tensorhold
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN, FOWNER] }
          volumeMounts:
            - { name: socket, mountPath: /run/tensorhold }
            - { name: data, mountPath: /var/lib/tensorhold }
            - { name: kernels, mountPath: /var/cache/tensorhold }
      containers:
        - name: server
          image: {{ quote $image }}
          # The cluster's DNS names each pod for its address, so one wildcard certificate serves every server.
          command:
            - bash
            - -c
            - exec tensorhold serve --advertise "${POD_IP//./-}.$0:7420" "$@"
            - {{ .Release.Namespace }}.pod.{{ .Values.clusterDomain }}
          args:
            - --listen=0.0.0.0:7420
            - {{ print "--cluster=" $cluster | quote }}
            {{- range .Values.follow }}
            - {{ print "--follow=" . | quote }}
            {{- end }}
            {{- if .Values.tls.enabled }}
            - --tls-cert=/run/secrets/tls/tls.crt
            - --tls-key=/run/secrets/tls/tls.key
            - --cluster-ca=/run/secrets/tls/ca.crt
            {{- else }}
            - --plaintext
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/run/secrets/tls/ca.crt
            {{- end }}
            {{- if .Values.etcd.caSecret }}
            - --etcd-ca=/run/secrets/etcd-ca/ca.crt
            {{- end }}
            {{- if .Values.etcd.clientSecret }}
            - --etcd-cert=/run/secrets/etcd-client/tls.crt
            - --etcd-key=/run/secrets/etcd-client/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - name: TENSORHOLD_HOST_NAME # so that the next pod on this node takes over its follows and copies
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
            - name: TENSORHOLD_ADDRESS # for `kubectl exec ... tensorhold cluster`
              value: /run/tensorhold/tensorhold.sock
            - name: TENSORHOLD_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ quote .Values.tokenSecret }}, key: token }
            {{- with .Values.etcd.passwordSecret }}
            - name: TENSORHOLD_ETCD_PASSWORD
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: password }
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 7420 }
            - { name: data, containerPort: 7421 }
          resources: {{ toJson .Values.resources }}
          # Through the socket, since Kubernetes' gRPC probes speak no TLS.
          startupProbe:
            exec: { command: {{ toJson $health }} }
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 300
          readinessProbe:
            exec: { command: {{ toJson $health }} }
            timeoutSeconds: 10
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/tensorhold }
            - { name: data, mountPath: /var/lib/tensorhold }
            - { name: kernels, mountPath: /var/cache/tensorhold }
            - { name: tmp, mountPath: /tmp }
            {{- range $name, $secret := $secrets }}{{ if $secret }}
            - { name: {{ $name }}, mountPath: /run/secrets/{{ $name }}, readOnly: true }
            {{- end }}{{ end }}
      volumes:
        {{- range $name, $path := .Values.hostPaths }}
        - name: {{ $name }}
          hostPath: { path: {{ quote $path }}, type: DirectoryOrCreate }
        {{- end }}
        - name: tmp
          emptyDir: {}
        {{- range $name, $secret := $secrets }}{{ if $secret }}
        - name: {{ $name }}
          secret: { secretName: {{ quote $secret }}, defaultMode: 0440 }
        {{- end }}{{ end }}
