apiVersion: apps/v1
kind: Deployment
metadata:
  name: varhouse
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    spec:
      automountServiceAccountToken: false
      # Service links would set VARHOUSE_PORT to a URL.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: varhouse
          image: varhouse:predict
          ports:
            - name: http
              containerPort: 8501
            - name: grpc
              containerPort: 8500
          envFrom:
            - secretRef:
                name: varhouse-tokens
            - secretRef:
                name: varhouse-store
          env:
            - name: VARHOUSE_MAX_BYTES_IN_FLIGHT
              value: 1GiB
            # A pod that passes its limit of ephemeral storage is evicted.
            - name: VARHOUSE_MAX_CACHE_BYTES
              value: 16GiB
            # A Service balances connections and not calls, so have gRPC clients connect anew.
            - name: VARHOUSE_GRPC_CHANNEL_ARGUMENTS
              value: grpc.max_connection_age_ms=60000
            # Named, so that a pod without them fails and does not keep a store of its own.
            - name: VARHOUSE_CATALOG
              valueFrom:
                secretKeyRef: {name: varhouse-store, key: VARHOUSE_CATALOG}
            - name: VARHOUSE_OBJECTS
              valueFrom:
                secretKeyRef: {name: varhouse-store, key: VARHOUSE_OBJECTS}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: # Lets the Service stop sending before the port closes.
                command: [sleep, "5"]
          resources:
            requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 4Gi}
            limits: {memory: 4Gi, ephemeral-storage: 24Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
