# The endpoint on KubeRay, at draftline-serve-svc:8000. Set the image and the model, then:
#   kubectl create secret generic draftline --from-env-file=secrets.env   # DRAFTLINE_API_KEY, and HF_TOKEN if needed
#   kubectl apply -f infra/rayservice.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: draftline
spec:
  serveConfigV2: |
    applications:
      - name: draftline
        route_prefix: /
        import_path: draftline.actors.serve:build_app
        args:
          model:
            name: Qwen/Qwen3-8B
          cluster:
            gpus_per_actor: 1
          serve:
            queue_limit: 512
            autoscaling:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 64
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps engines off the head
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.com/draftline:TAG
              env: &environment
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH # OpenAI's error body when a replica is lost
                  value: draftline.endpoint.proxy.middlewares
                - name: DRAFTLINE_API_KEY # a pod does not start without it, so the endpoint is never open by mistake
                  valueFrom:
                    secretKeyRef: {name: draftline, key: DRAFTLINE_API_KEY}
              envFrom:
                - secretRef: {name: draftline}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 60
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: registry.example.com/draftline:TAG
                env: *environment
                envFrom:
                  - secretRef: {name: draftline}
                resources:
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: 1}
