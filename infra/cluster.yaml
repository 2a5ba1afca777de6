# A cluster on AWS for Ray's launcher: a small head, and spot GPU workers. Set the image and the AMIs, make the two
# instance profiles from infra/iam (see docs/clusters.md), then:
#   ray up infra/cluster.yaml
#   ray dashboard infra/cluster.yaml    # forwards the Jobs API to 127.0.0.1:8265
#   draftline submit configs/s3.yaml --address http://127.0.0.1:8265
cluster_name: draftline
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/draftline:TAG
  container_name: draftline
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # keeps engines off the head
    node_config:
      InstanceType: m6i.xlarge
      ImageId: ami-00000000000000000 # one with Docker, such as the Deep Learning Base AMI for Ubuntu
      IamInstanceProfile: {Name: draftline-head} # the launcher's default one may not pass a role to the workers
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: ami-00000000000000000 # the same, with NVIDIA's driver (580 or later) and container toolkit
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: draftline-worker} # may read and write the bucket, so no key is copied anywhere
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 250}}

# The image holds everything, and the launcher's default commands would install another Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
