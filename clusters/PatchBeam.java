// Writes changed copies of two classes of Beam into the jar args[0], which precedes Beam's jars on
// the class path. Neither change affects how a pipeline is translated or executed.

import static java.lang.constant.ConstantDescs.CD_List;
import static java.lang.constant.ConstantDescs.CD_String;
import static java.lang.constant.ConstantDescs.CD_int;
import static java.lang.constant.ConstantDescs.CD_void;
import static java.lang.constant.ConstantDescs.INIT_NAME;

static final String SERVER_FACTORY =
    "org/apache/beam/sdk/fn/server/ServerFactory$InetSocketAddressServerFactory.class";
static final String RESOURCES_DETECTOR =
    "org/apache/beam/sdk/util/construction/resources/ClasspathScanningResourcesDetector.class";

boolean isChanged;

void main(String[] args) throws IOException {
  var serverFactory = transformClass(SERVER_FACTORY, this::bindLoopback);
  var resourcesDetector = transformClass(RESOURCES_DETECTOR, this::skipClassPathScan);
  try (var jar = new JarOutputStream(Files.newOutputStream(Path.of(args[0])))) {
    jar.putNextEntry(new JarEntry(SERVER_FACTORY));
    jar.write(serverFactory);
    jar.putNextEntry(new JarEntry(RESOURCES_DETECTOR));
    jar.write(resourcesDetector);
  }
}

byte[] transformClass(String path, CodeTransform transform) throws IOException {
  isChanged = false;
  try (var original = ClassLoader.getSystemResourceAsStream(path)) {
    var classFile = ClassFile.of();
    var model = classFile.parse(original.readAllBytes());
    var result = classFile.transformClass(model, ClassTransform.transformingMethodBodies(transform));
    if (!isChanged) {
      throw new IllegalStateException(path + " lacks the call that is to be replaced.");
    }
    return result;
  }
}

/*
 * Replaces NettyServerBuilder.forPort(port) with forAddress(127.0.0.1:port). The job server and the
 * task managers' Fn API servers have no authentication, and would listen on every interface
 * whatever --job-host says.
 */
void bindLoopback(CodeBuilder code, CodeElement element) {
  if (!(element instanceof InvokeInstruction call && call.name().equalsString("forPort"))) {
    code.with(element);
    return;
  }
  isChanged = true;
  var addressType = ClassDesc.of("java.net.InetSocketAddress");
  var builderType = call.owner().asSymbol();
  var forAddressType = MethodTypeDesc.of(builderType, ClassDesc.of("java.net.SocketAddress"));
  int portSlot = code.allocateLocal(TypeKind.INT);
  code.istore(portSlot)
      .new_(addressType)
      .dup()
      .ldc("127.0.0.1")
      .iload(portSlot)
      .invokespecial(addressType, INIT_NAME, MethodTypeDesc.of(CD_void, CD_String, CD_int))
      .invokestatic(builderType, "forAddress", forAddressType);
}

/*
 * Replaces ClassGraph.getClasspathFiles() with List.of(). Each job would upload the job server's
 * 170 MB of jars, which the task managers have on their class path already.
 */
void skipClassPathScan(CodeBuilder code, CodeElement element) {
  if (element instanceof InvokeInstruction call && call.name().equalsString("getClasspathFiles")) {
    isChanged = true;
    code.pop().invokestatic(CD_List, "of", MethodTypeDesc.of(CD_List), true);
  } else {
    code.with(element);
  }
}
