# One server with the cache. docs/rollout.md says what to change, and why each setting is here.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang-canary
spec:
  replicas: 1
  strategy:
    type: Recreate # a second pod would wait for GPUs that the first still holds
  selector:
    matchLabels: { app: sglang, track: canary }
  template:
    metadata:
      labels: { app: sglang, track: canary }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "30000"
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 600
      containers:
        - name: sglang
          image: YOUR_REGISTRY/sglang-unified-cache:0.5.23
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=/models/gpt-oss-120b
            - --tp-size=2
            - --radix-cache-backend=unified-cache
            - --enable-metrics
            - --enable-cache-report
            - --host=0.0.0.0
            - --port=30000
          ports:
            - { name: http, containerPort: 30000 }
          resources:
            limits: { nvidia.com/gpu: 2 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /ready, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 5
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models }
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 32Gi }
