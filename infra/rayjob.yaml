# One job on a Ray cluster that KubeRay makes for it. Set the image and the paths, then:
#   kubectl create secret generic draftline --from-env-file=secrets.env   # AWS_* and HF_TOKEN, if needed
#   kubectl apply -f infra/rayjob.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: draftline-job
data:
  job.yaml: |
    model:
      name: Qwen/Qwen3-8B
    input:
      paths: [s3://my-bucket/prompts/]
    output:
      path: s3://my-bucket/results/
    decoding:
      temperature: 0.7
      max_tokens: 1024
    cluster:
      actors: 4
      gpus_per_actor: 1
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: draftline-job
spec:
  entrypoint: draftline run /etc/draftline/job.yaml
  backoffLimit: 3 # each retry resumes the job
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    # The job starts with the first worker, and takes in the others as they come.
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
              envFrom:
                - secretRef: {name: draftline, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: settings, mountPath: /etc/draftline, readOnly: true}
          volumes:
            - name: settings
              configMap: {name: draftline-job}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: registry.example.com/draftline:TAG
                envFrom:
                  - secretRef: {name: draftline, optional: true}
                resources:
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: 1}
