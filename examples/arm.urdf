<?xml version="1.0"?>
<!-- An invented arm of seven joints, 1.3 m long, with a gripper. Its shapes need no mesh files. -->
<robot name="seven">
  <link name="base">
    <collision>
      <origin xyz="0 0 0.08"/>
      <geometry><cylinder radius="0.09" length="0.16"/></geometry>
    </collision>
  </link>
  <link name="shoulder">
    <collision>
      <origin xyz="0 0 0.09"/>
      <geometry><cylinder radius="0.07" length="0.18"/></geometry>
    </collision>
  </link>
  <link name="upper_arm">
    <collision>
      <origin xyz="0 0 0.1"/>
      <geometry><cylinder radius="0.06" length="0.2"/></geometry>
    </collision>
  </link>
  <link name="elbow">
    <collision>
      <origin xyz="0 0 0.1"/>
      <geometry><cylinder radius="0.06" length="0.2"/></geometry>
    </collision>
  </link>
  <link name="forearm">
    <collision>
      <origin xyz="0 0 0.1"/>
      <geometry><cylinder radius="0.05" length="0.2"/></geometry>
    </collision>
  </link>
  <link name="wrist">
    <collision>
      <origin xyz="0 0 0.1"/>
      <geometry><cylinder radius="0.05" length="0.2"/></geometry>
    </collision>
  </link>
  <link name="hand">
    <collision>
      <origin xyz="0 0 0.04"/>
      <geometry><cylinder radius="0.04" length="0.08"/></geometry>
    </collision>
  </link>
  <link name="gripper">
    <collision>
      <origin xyz="0 0 0.04"/>
      <geometry><box size="0.04 0.12 0.08"/></geometry>
    </collision>
  </link>
  <link name="tool"/>
  <joint name="joint1" type="revolute">
    <parent link="base"/>
    <child link="shoulder"/>
    <origin xyz="0 0 0.16"/>
    <axis xyz="0 0 1"/>
    <limit lower="-2.9" upper="2.9" velocity="1.7" effort="100"/>
  </joint>
  <joint name="joint2" type="revolute">
    <parent link="shoulder"/>
    <child link="upper_arm"/>
    <origin xyz="0 0 0.18"/>
    <axis xyz="0 1 0"/>
    <limit lower="-2.0" upper="2.0" velocity="1.7" effort="100"/>
  </joint>
  <joint name="joint3" type="revolute">
    <parent link="upper_arm"/>
    <child link="elbow"/>
    <origin xyz="0 0 0.2"/>
    <axis xyz="0 0 1"/>
    <limit lower="-2.9" upper="2.9" velocity="1.7" effort="100"/>
  </joint>
  <joint name="joint4" type="revolute">
    <parent link="elbow"/>
    <child link="forearm"/>
    <origin xyz="0 0 0.2"/>
    <axis xyz="0 1 0"/>
    <limit lower="-2.5" upper="2.5" velocity="2.2" effort="100"/>
  </joint>
  <joint name="joint5" type="revolute">
    <parent link="forearm"/>
    <child link="wrist"/>
    <origin xyz="0 0 0.2"/>
    <axis xyz="0 0 1"/>
    <limit lower="-2.9" upper="2.9" velocity="2.4" effort="100"/>
  </joint>
  <joint name="joint6" type="revolute">
    <parent link="wrist"/>
    <child link="hand"/>
    <origin xyz="0 0 0.2"/>
    <axis xyz="0 1 0"/>
    <limit lower="-2.0" upper="2.0" velocity="3.1" effort="100"/>
  </joint>
  <joint name="joint7" type="revolute">
    <parent link="hand"/>
    <child link="gripper"/>
    <origin xyz="0 0 0.08"/>
    <axis xyz="0 0 1"/>
    <limit lower="-3.0" upper="3.0" velocity="3.1" effort="100"/>
  </joint>
  <joint name="mount" type="fixed">
    <parent link="gripper"/>
    <child link="tool"/>
    <origin xyz="0 0 0.08"/>
  </joint>
</robot>
