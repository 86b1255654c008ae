# Runs the gateways, which serve the socket API and the HTTP API from all nodes. docs/fleet.md has the steps.

variable "forkd" {
  description = "The program, which must be on each machine."
  default     = "/usr/bin/forkd"
}

variable "tls_dir" {
  description = "Holds authority.pem, gateway.pem and gateway.key."
  default     = "/etc/forkd/tls"
}

variable "node_pool" {
  description = "Where they run. The gateway's key commands every node, so best on machines without guests."
  default     = "default"
}

variable "count" {
  default = 2
}

variable "socket_dir" {
  description = "Gets gateway-0.sock and so on."
  default     = "/run/forkd"
}

variable "config" {
  description = "More of forkd's configuration, as TOML with dotted keys, such as those of [http]."
  default     = ""
}

job "forkd-gateway" {
  type      = "service"
  node_pool = var.node_pool

  group "gateway" {
    count = var.count

    spread {
      attribute = "${node.unique.id}"
    }

    network {
      port "http" {}
    }

    restart {
      attempts = 10
      interval = "1m"
      delay    = "1s"
      mode     = "delay"
    }

    service {
      name     = "forkd-gateway"
      provider = "nomad"
      port     = "http"

      check {
        type     = "tcp"
        interval = "10s"
        timeout  = "5s"
      }
    }

    task "forkd" {
      driver = "raw_exec"

      config {
        command = var.forkd
        args = [
          "--gateway", "--config", "${NOMAD_TASK_DIR}/forkd.toml", "--http", "${NOMAD_ADDR_http}",
          "--socket", "${var.socket_dir}/gateway-${NOMAD_ALLOC_INDEX}.sock",
        ]
      }

      # Sets NOMAD_TOKEN, for Nomad's socket.
      identity {
        env = true
      }

      template {
        destination = "local/forkd.toml"
        data        = <<-TOML
          fleet.nomad = "{{ env "NOMAD_SECRETS_DIR" }}/api.sock"
          fleet.nomad_namespace = "{{ env "NOMAD_NAMESPACE" }}"
          fleet.authority = "${var.tls_dir}/authority.pem"
          fleet.certificate = "${var.tls_dir}/gateway.pem"
          fleet.key = "${var.tls_dir}/gateway.key"
          ${var.config}
        TOML
      }

      resources {
        cpu    = 500
        memory = 1024
      }
    }
  }
}
