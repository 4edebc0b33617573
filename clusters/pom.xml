<?xml version="1.0" encoding="UTF-8"?>
<!-- The class path of the job manager, the task managers and Beam's job server. Nothing is built. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>shardmill</groupId>
  <artifactId>flink-class-path</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <dependencies>
    <!-- Contains the job server's main class, and depends on Flink's runtime. -->
    <dependency>
      <groupId>org.apache.beam</groupId>
      <artifactId>beam-runners-flink-1.20</artifactId>
      <version>2.77.0</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>2.0.17</version>
    </dependency>
  </dependencies>
</project>
